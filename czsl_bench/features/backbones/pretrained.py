"""Distinguishes a tower's pretrained weights from those that a method has added to it."""

from collections.abc import Mapping

from torch import Tensor, nn

_PLACE = "_place_in_the_backbone"  # an attribute of a module, so that a method's copy of the module has it too


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns a module's parameters and buffers, without those of its children."""
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


class Pretrained:
    """A list of the towers' pretrained modules. Create it before a method gets the towers."""

    def __init__(self, towers: Mapping[str, nn.Module]) -> None:
        self.modules = {module: set(own_tensors(module)) for tower in towers.values() for module in tower.modules()}
        self._sizes: dict[str, dict[tuple[str, str], int]] = {}  # by tower, then by module and parameter
        for side, tower in towers.items():
            self._sizes[side] = {}
            for path, module in tower.named_modules():
                setattr(module, _PLACE, f"{side}.{path}")
                for name, parameter in module.named_parameters(recurse=False):
                    self._sizes[side][f"{side}.{path}", name] = parameter.numel()

    def share_trained(self, method: nn.Module) -> float:
        """Returns the fraction of a tower's pretrained parameters that the method trains, also in copies of it.

        With two towers, it returns the larger fraction.
        """
        trained = {
            (getattr(module, _PLACE, None), name)
            for module in method.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        shares = [
            sum(size for place, size in sizes.items() if place in trained) / sum(sizes.values())
            for sizes in self._sizes.values()
        ]
        return max(shares, default=0.0)
