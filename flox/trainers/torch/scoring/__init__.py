"""Losses and metrics that do not depend on batch size, or on how rows are dealt to endpoints."""
