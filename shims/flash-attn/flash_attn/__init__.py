"""Not the original: this is fulmen.compat.flash_attn under its name."""

from flash_attn import flash_attn_interface
from fulmen.compat.flash_attn import *
from fulmen.compat.flash_attn import __version__
