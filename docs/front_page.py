"""Refresh the README's printed table and picture from its example: python docs/front_page.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

readme = Path(__file__).parents[1] / "README.md"
text, names = readme.read_text(encoding="utf-8"), {}
exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
table = f"```text\n{names['result']}\n```"
text = re.sub(r"```text\n.*?```", lambda _: table, text, count=1, flags=re.DOTALL)
readme.write_text(text, encoding="utf-8")
plt.savefig(Path(__file__).with_name("prediction.png"), dpi=80)
