"""Each family of backbones against its own library."""

import pytest
import torch
import torchvision
import transformers

from czsl_bench.features import crops
from czsl_bench.features.backbones import load_backbone
from czsl_bench.features.backbones.stand_ins import stand_in
from czsl_bench.features.backbones.timm import TimmBackbone
from czsl_bench.features.inputs import FEATURES, STAGES
from support import NOISE

PIXELS = torch.tensor(crops.centre_view(NOISE, crops.Framing.imagenet(112)))[None]


def test_torchvisions_resnet_gives_its_own_pooled_features(monkeypatch):
    network = torchvision.models.resnet18().eval()
    monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", lambda *_, **__: network.state_dict())
    features = load_backbone("torchvision:resnet18")(
        torch.tensor(crops.centre_view(NOISE, crops.Framing.imagenet(224)))[None]
    )
    network.fc = torch.nn.Identity()
    expected = network(torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()(NOISE)[None])
    torch.testing.assert_close(features["pooled"], expected, atol=1e-4, rtol=1e-4)
    assert features["maps"].shape == (1, 7, 7, 512)


@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_timm_maps_are_channels_last(name, monkeypatch):
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    pooled, maps = load_backbone(f"timm:{name}")(
        torch.tensor(crops.centre_view(NOISE, crops.Framing.imagenet(224)))[None]
    ).values()
    assert maps.shape[1] == maps.shape[2] in (7, 14) and maps.shape[3] == pooled.shape[1]


def test_timms_resnet_is_torchvisions_when_it_has_those_weights(monkeypatch):
    import timm

    state, create = torchvision.models.resnet18().state_dict(), timm.create_model

    def with_those_weights(name, pretrained, **options):
        (network := create(name, **options)).load_state_dict(state, strict=False)
        return network

    monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", lambda *_, **__: state)
    monkeypatch.setattr(timm, "create_model", with_those_weights)
    default, copy = load_backbone("torchvision:resnet18"), load_backbone("timm:resnet18.tv_in1k")
    torch.testing.assert_close(copy(PIXELS), default(PIXELS))
    assert copy.digest() == default.digest()


def outputs_of(modules, work):
    outputs = []
    hooks = [module.register_forward_hook(lambda _, __, output: outputs.append(output)) for module in modules]
    result = work()
    for hook in hooks:
        hook.remove()
    return result, outputs


@pytest.mark.parametrize("name", ["torchvision:resnet18", "timm:resnet10t"])
def test_a_resnets_stages_are_its_four_layers_averaged_down_to_14(name):
    backbone = stand_in(name, False, 0).backbone
    layers = [module for module in backbone.network.children() if isinstance(module, torch.nn.Sequential)][-4:]
    features, outputs = outputs_of(layers, lambda: backbone(PIXELS, FEATURES))
    assert [output.shape[-1] for output in outputs] == [28, 14, 7, 4]
    expected = [torch.nn.functional.avg_pool2d(outputs[0], 2), *outputs[1:]]
    torch.testing.assert_close([features[stage].permute(0, 3, 1, 2) for stage in STAGES], expected)
    torch.testing.assert_close(features["tokens"], outputs[3].flatten(2).transpose(1, 2))
    torch.testing.assert_close(backbone(PIXELS), {kind: features[kind] for kind in ("pooled", "maps")})


@pytest.mark.parametrize("family", ["timm", "clip", "siglip", "dinov2"])
def test_a_transformers_stages_are_its_quarters_after_the_last_norm(family):
    if family == "timm":
        import timm

        network = timm.create_model("test_vit", depth=8, img_size=112, num_classes=0)
        backbone, blocks, norm, leading = TimmBackbone(network).eval(), network.blocks, network.norm, 1
    else:
        depth = {"num_hidden_layers": 8}
        sides = depth if family == "dinov2" else {"vision_config": depth, "text_config": {"num_hidden_layers": 1}}
        transformers.AutoConfig.for_model(family, **sides).save_pretrained("model")
        backbone, leading = stand_in("hf:model", False, 16).backbone, int(family != "siglip")
        blocks, norm = (
            backbone.blocks(),
            backbone.network.layernorm if family == "dinov2" else backbone.network.post_layernorm,
        )
    features, outputs = outputs_of(blocks, lambda: backbone(PIXELS, FEATURES))
    expected = [norm(output)[:, leading:].unflatten(1, (7, 7)) for output in outputs[1::2]]
    torch.testing.assert_close([features[stage] for stage in STAGES], expected)
    torch.testing.assert_close(features["tokens"], outputs[-1] if family == "clip" else norm(outputs[-1]))
    torch.testing.assert_close(features["maps"].flatten(1, 2), features["tokens"][:, leading:])
    torch.testing.assert_close(backbone(PIXELS), {kind: features[kind] for kind in ("pooled", "maps")})


def test_a_first_download_is_announced_on_standard_error(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    state = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, path, *_, **__: torch.save(state, path))
    load_backbone("torchvision:resnet18")
    printed = capsys.readouterr()
    assert printed.out == "" and "Downloading" in printed.err
