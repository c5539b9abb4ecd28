"""Examples. This file keeps an installed package of the same name from shadowing them."""
