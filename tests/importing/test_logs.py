"""CSV logs as loggers write them and as spreadsheets save them."""

import math

import pytest

from ckptstore.errors import CkptError
from ckptstore.importing.logs import read_log

EXPECTED = [(0, 999, {"loss": 1.125, "val_loss": 0.5}), (1, 1999, {"loss": 2.5e-05})]


def rows(tmp_path, text):
    path = tmp_path / "log.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return [(row.epoch, row.step, row.metrics) for row in read_log(path)]


@pytest.mark.parametrize(
    "text",
    [
        "epoch,loss,step,val_loss\n0,1.125,999,0.5\n1,2.5e-05,1999,NA\n",
        "\ufeffepoch;loss;step;val_loss\r\n0;1,125;999;0,5\r\n1;2,5E-05;1.999;\r\n",
        "sep=\t\rEpoch\tloss\tStep\tval_loss\r0.0\t1.125\t999\t0.5\r1.0\t0.000025\t1,999\t#N/A",
        'epoch,loss,step,val_loss\n"0","1,125","999","0,5"\n"1","0,000025","1 999",""\n',
        "Loss by epoch;;;\n;;;\n;epoch ; loss;step;val_loss\n\n"
        ";0;1.125;999;50%\n;1;2.5e-5;1999\n;Total;1;2998",
        "epoch,loss,step,val_loss\n0,tensor(1.1250),999,np.float32(0.5)\n"
        "1,\"tensor(2.5000e-05, device='cuda:0')\",1999,\n",
        'epoch,f1,loss,step,val_loss\n0,"""[0.1, 0.2]""",1.125,999,0.5\n'
        "epoch,f1,loss,step,val_loss\n1,,2.5e-05,1999,NA\nExported on 2 May 2024\n",
    ],
)
def test_every_spelling_gives_the_same_rows(tmp_path, text):
    assert rows(tmp_path, text) == EXPECTED


def test_retyped_names_and_accounting_negatives(tmp_path):
    found = rows(tmp_path, "Epoch,Loss,Val Loss\n0,(1.5),2.5-\n")
    assert found == [(0, None, {"loss": -1.5, "val_loss": -2.5})]
    assert rows(tmp_path, "epoch,val_AUC\n0,0.5\n") == [(0, None, {"val_AUC": 0.5})]


def test_nan_is_a_value_and_not_a_gap(tmp_path):
    [(_, _, metrics)] = rows(tmp_path, "epoch,loss\n0,nan\n")
    assert math.isnan(metrics["loss"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch,loss\n0,1,5\n", "line 2 of log.csv has more cells"),
        ('epoch,loss\n0,"1,125"\n', "decimal mark or a thousands separator"),
        ("epoch;loss\n0;1.553.315.997\n", "decimal mark or a thousands separator"),
        ("epoch,loss\n0,0.5\n1,O.4\n", "line 3 of log.csv: loss is 'O.4'"),
        ("epoch,loss\n0.5,0.5\n", "not a whole number"),
        ("epoch,loss,loss\n0,1,2\n", "two columns"),
        ("loss,val_loss\n1,2\n", "no header"),
        ("epoch,loss\n0,1\n".encode("utf-16"), "UTF-8"),
        ("epoch,loss\n", "no rows"),
    ],
)
def test_a_doubtful_log_is_refused(tmp_path, text, message):
    with pytest.raises(CkptError, match=message):
        rows(tmp_path, text)
