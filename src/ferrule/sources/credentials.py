"""This module keeps the former names of `ferrule.core.masking.Credentials` while its users move."""

from ferrule.core import masking


class Credentials(masking.Credentials):
    hidden_in = masking.Credentials.mask
    hidden_in_bytes = masking.Credentials.mask_bytes
