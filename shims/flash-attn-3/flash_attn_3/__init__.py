from fulmen.compat.flash_attn_3 import __version__
