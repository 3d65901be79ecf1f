from fulmen.compat.flash_attn.ops.triton.rotary import *
