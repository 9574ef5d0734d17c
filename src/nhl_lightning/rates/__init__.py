"""What an optimizer does to each layer, and the parameter groups that put it right."""

from nhl_lightning.rates.groups import mean_field_param_groups
from nhl_lightning.rates.start import mean_field_init_
from nhl_lightning.rates.transfer import transfer_init_, transfer_rates_

__all__ = ["mean_field_init_", "mean_field_param_groups", "transfer_init_", "transfer_rates_"]
