"""Stands in for `pynvml`, with the cards in the `cards.json` beside it."""

import json
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND = 3, 9, 12

NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    value = property(lambda self: self.args[0])


def _cards():
    cards = json.loads(Path(__file__).with_name("cards.json").read_text())
    return [{"uuid": f"GPU-{index}{index}ab"} | card for index, card in enumerate(cards)]


def nvmlInit():
    if any(card.get("mismatch") for card in _cards()):
        raise NVMLError(18)


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "580.1"


def nvmlSystemGetCudaDriverVersion_v2():
    version = next((card["cuda"] for card in _cards() if "cuda" in card), 13000)
    if version is None:
        raise NVMLError(NVML_ERROR_LIBRARY_NOT_FOUND)
    return version


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    if _cards()[index].get("lost"):
        raise NVMLError(15)
    return _cards()[index]


def nvmlDeviceGetHandleByUUID(uuid):
    for card in _cards():
        if uuid == card.get("slice", {}).get("uuid"):
            return card["slice"] | {"parent": card}
    raise NVMLError(6)


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle):
    return handle["parent"]


def nvmlDeviceGetMigMode(handle):
    if "slice" not in handle:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return [1, 1]


def nvmlDeviceGetMigDeviceHandleByIndex(handle, _):
    return handle["slice"]


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(**handle)


def nvmlDeviceGetName(_):
    return "Fake card"


def nvmlDeviceGetUUID(handle):
    return handle["uuid"]


def nvmlDeviceGetCudaComputeCapability(handle):
    return handle["capability"], 0
