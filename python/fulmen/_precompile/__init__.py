"""`fulmen precompile`, which fills the kernel cache for a model without a GPU."""
