"""Of the original's layers, the rotary embedding."""
