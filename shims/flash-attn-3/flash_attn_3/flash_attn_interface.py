"""Not the original: this is fulmen.compat.flash_attn_3 under its name."""

from fulmen.compat.flash_attn_3 import *
from fulmen.compat.flash_attn_3 import __version__, _flash_attn_backward, _flash_attn_forward
