"""Speed and scale. This file keeps an installed package of the same name from shadowing it."""
