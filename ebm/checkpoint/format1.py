"""The reader of format 1, whose dictionaries did not name their types."""

from typing import Any

from ebm.checkpoint.encoding import TAG, decoded, plain

Stored = dict[str, Any]
RENAMED = ("levels", "level", "guide")


def upgraded(contents: Stored) -> Stored:
    """The same checkpoint in the current format."""
    read = {"real": _real, "binary": _binary, "images": _images}[contents["kind"]]
    kept = {key: value for key, value in contents.items() if key != "density"}
    if "progress" in kept:
        progress = kept["progress"]
        kept["progress"] = progress | {"optimizer": progress["optimizer"] | {"lr": 0.0}}
    # Its rows were split by other rules, which evaluating and resuming must repeat.
    return kept | {"model": read(contents["density"]), "split_rules": 1}


def _typed(name: str, fields: Stored | None, **parts: object) -> Stored | None:
    kept = {key: value for key, value in (fields or {}).items() if key not in RENAMED}
    return fields and {TAG: name} | kept | parts


def _schema(stored: Stored) -> Stored | None:
    columns = [_typed("column", each, categories=each["levels"]) for each in stored["columns"]]
    return _typed("schema", stored, columns=columns)


def _network_energy(stored: Stored, chart: Stored | None = None) -> Stored | None:
    net, wall = _typed("network", stored["net"]), _typed("wall", stored["wall"])
    return _typed("network_energy", stored, net=net, wall=wall, chart=chart)


def _number_outliers(stored: Stored) -> Stored | None:
    """Its landmarks were samples of the model: groups of one, of which ten counted."""
    scatters = stored["landmarks"].new_zeros(len(stored["landmarks"]))
    return _typed("number_outliers", stored, scatters=scatters, neighbours=10)


def _real(stored: Stored) -> Stored | None:
    latent = stored["latent"]
    stages = {
        name: _typed(name, latent["transform"][name]) for name in ("warp", "relief", "support")
    }
    transform = _typed("transform", latent["transform"], **stages)
    return _typed(
        "table",
        stored,
        schema=_schema(stored["schema"]),
        latent=_typed(
            "latent",
            latent,
            transform=transform,
            network=_network_energy(latent["level"], plain(decoded(transform).chart)),
            mixture=_typed("gaussian_mixture", latent["guide"]),
        ),
        normalizer=_typed("log_z", stored["normalizer"]),
        outliers=stored["outliers"] and _number_outliers(stored["outliers"]),
    )


def _binary(stored: Stored) -> Stored | None:
    return _typed(
        "table",
        stored,
        schema=_schema(stored["schema"]),
        latent={
            TAG: "bit_latent",
            "network": _network_energy(stored["level"]),
            "mixture": _typed("bit_mixture", stored["guide"]),
        },
        normalizer=_typed("log_z", stored["normalizer"]),
        outliers=_typed("energy_outliers", stored["outliers"]),
    )


def _images(stored: Stored) -> Stored | None:
    outliers = _typed("image_outliers", stored["outliers"])
    return _typed("images", stored, net=_typed("network", stored["net"]), outliers=outliers)
