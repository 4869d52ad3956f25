import torch

from vlplat.backends import hardware


def test_auto_takes_the_emptiest_card_that_answers(monkeypatch):
    def memory(card):
        if card.index == 0:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
        return {1: 9, 2: 5}[card.index], 10

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    assert hardware.choose_device("auto") == torch.device("cuda:1")
