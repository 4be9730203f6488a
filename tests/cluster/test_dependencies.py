"""What `--pip` makes of its arguments."""

import pytest

from rlsys import InputError
from rlsys.cluster.submit.dependencies import find_dependencies

FILE = """# mine
Sympy >= 1.12  # for the judge

--extra-index-url https://${USER}:${TOKEN}@example.org/simple
-r more/inner.txt
six==1.16.0 \\
    --hash=sha256:00
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_requirements_file_is_read_as_pip_reads_it(tmp_path, encoding, newline):
    (tmp_path / "more").mkdir()
    (tmp_path / "requirements.txt").write_text(FILE, encoding, newline=newline)
    (tmp_path / "more/inner.txt").write_text("./mine-1-py3-none-any.whl\nrich; python_version > '3'")
    (tmp_path / "more/mine-1-py3-none-any.whl").write_text("1")
    found = find_dependencies([str(tmp_path / "requirements.txt"), "a[b]<2"])
    ((name, file),) = found.archives.items()
    assert file.samefile(tmp_path / "more/mine-1-py3-none-any.whl")
    assert found.requirements == [
        "Sympy >= 1.12",
        "--extra-index-url https://${USER}:${TOKEN}@example.org/simple",
        f"${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{name}",
        "rich; python_version > '3'",
        "six==1.16.0 --hash=sha256:00",
        "a[b]<2",
    ]
    file.write_text("2")  # or Ray would reuse the environment that has the old wheel
    assert find_dependencies([str(file)]).archives.keys() != {name}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--index-url https://me:hunter22@example.org/simple", "line 2: a URL holds a login"),
        ("lib @ git+https://ghp_hunter22abc@example.org/lib", "line 2: a URL holds a login"),
        ("-e .", "build a wheel"),
        ("-c constraints.txt", "not a requirement"),
        ("numpy scipy", "not a requirement"),
        ("gone.whl", "no file"),
        ("-r gone.txt", "cannot read"),
        ("-r requirements.txt", "includes itself"),
    ],
)
def test_what_would_leak_or_cannot_reach_the_nodes_is_refused(tmp_path, line, cause):
    (file := tmp_path / "requirements.txt").write_text(f"six\n{line}")
    with pytest.raises(InputError, match=f"^--pip: .*{cause}") as refusal:
        find_dependencies([str(file)])
    assert "hunter22" not in str(refusal.value)
