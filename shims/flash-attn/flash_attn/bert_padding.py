from fulmen.compat.flash_attn.bert_padding import *
