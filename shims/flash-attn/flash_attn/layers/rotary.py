from fulmen.compat.flash_attn.layers.rotary import *
