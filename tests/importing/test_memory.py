import numpy as np
from safetensors.numpy import save_file

from tests.peak import on_linux, peak_mib


@on_linux
def test_importing_several_files_holds_no_more_than_importing_one(tmp_path):
    paths = [tmp_path / f"epoch-{epoch}.safetensors" for epoch in range(1, 7)]
    for epoch, path in enumerate(paths):
        save_file({"w": np.full(25_000_000, epoch, "f4")}, path)
    one = peak_mib("import", paths[0], "--store", tmp_path / "one")
    assert peak_mib("import", *paths, "--store", tmp_path / "all") < min(one + 40, 200)
