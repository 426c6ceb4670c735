import re
from pathlib import Path

pytest_plugins = ["pytester"]

GUIDE = Path(__file__).parents[2] / "docs/testing.md"


def test_the_tests_in_the_guide_pass(pytester):
    code = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", GUIDE.read_text()))
    pytester.makepyfile(code)
    result = pytester.runpytest_subprocess("--asyncio-mode=auto", timeout=100)
    result.assert_outcomes(passed=code.count("def test_"), warnings=0)
