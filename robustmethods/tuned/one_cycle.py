"""The learning rate schedule of all three stages."""

from robustcore.training.method import Method

_WARMUP_FRACTION = 0.1


class OneCycle(Method):
    def get_rate_factor(self, progress: float) -> float:
        """Rise linearly over the first tenth of the run, then fall linearly to zero."""
        return min(0.02 + progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
