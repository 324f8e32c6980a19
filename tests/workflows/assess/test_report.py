import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import opecast

MARKUP = "<script>document.title='ran'</script><img src=x>$\\frac$[/b]"


def test_report_escapes_text_and_loads_no_resources(uniform_log, assess, tmp_path, capsys):
    browser = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    log = uniform_log().replace({"B": MARKUP}).rename(columns={"y": "<i>y</i>"})
    log["group"] = np.where(log["x"] > log["x"].median(), MARKUP, "plain")
    targets = {MARKUP: opecast.Always(MARKUP), "never": opecast.Always("<u>C</u>")}
    result = assess(log, reward="<i>y</i>", targets=targets, by="group", out=tmp_path / "out")
    result.show()
    assert "[/b]" in capsys.readouterr().out and "<script" not in result._repr_html_()

    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-first-run", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    page = (tmp_path / "out/report.html").as_uri()
    dom = subprocess.run(
        [browser, *flags, page], capture_output=True, text=True, timeout=120, check=True
    ).stdout
    assert "<title>Should the policy change?" in dom
    assert "&lt;script&gt;" in dom and not re.search("<(script|i|u|link)[ >]", dom)
    assert set(re.findall(r'(?:src|href)="(.{10})', dom)) == {"data:image"}
    assert dom.index("of the decisions.") < dom.index("<h2>")


def test_redacted_report_holds_no_row_identity_or_value(uniform_log, assess):
    log = (
        uniform_log()
        .assign(y=lambda frame: frame["y"] + frame["x"])
        .rename(index="user{}@example.org".format)
    )
    log.loc["user17@example.org", ["arm", "y", "p"]] = ["B", 987.6, 1.23e-9]
    log["team"] = np.where(np.arange(len(log)) % 2, "ada@example.org", "bob@example.org")
    # The interval of an action that was never logged ends at the largest reward.
    targets = {"new": opecast.Always("B"), "unlogged": opecast.Always("C")}
    result = assess(log, pool=log[["x"]], max_steps=15, targets=targets, by="team")
    assert result.summary["targets"]["unlogged"]["interval"][1] == 987.6
    assert result.round_private_intervals().summary["targets"]["unlogged"]["interval"][1] == 1000
    for private in ("user17@example.org", "987.6", "1.23e-09"):
        assert private in result.render_html() and private in repr(result) + str(result.summary)
        assert private not in result.render_html(redact=True)
    assert "example.org" not in result.render_html(redact=True)
    assert "\ufff9" not in result.render_html() + repr(result) + json.dumps(
        result.summary, ensure_ascii=False
    )
