from fulmen.compat.flash_attn._extension import *
