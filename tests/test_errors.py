from vlplat.protocol.errors import as_error


def test_failed_import_is_described_by_what_stopped_it():
    error = ModuleNotFoundError("Could not import module 'AttentionInterface'.")
    error.__cause__ = RuntimeError("operator torchvision::nms does not exist")
    message = as_error(error, "Reading the model").message
    assert "RuntimeError: operator torchvision::nms does not exist" in message
    assert "vlplat doctor" in message
