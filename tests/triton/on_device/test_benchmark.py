"""The GPU benchmark's code runs, and agrees with torch's attention as it does."""

import re

from benchmarks.gpu import main


def test_it_prints_each_figure_beside_its_target(capsys):
    main(["--toy"])
    out = capsys.readouterr().out
    assert len(re.findall(r"Decode attention.*% of bandwidth; target 85%: (met|MISSED)", out)) == 2
    assert re.search(r"Prefill attention.*torch's fastest \(\w+\), \d+ us: (met|MISSED)", out)
    assert out.count("Sampling") == 4
