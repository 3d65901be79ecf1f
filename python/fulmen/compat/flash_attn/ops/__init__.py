"""Of the original's operators, the rotary embedding."""
