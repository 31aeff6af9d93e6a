import nbclient
import nbformat

DEFINE = """
@dataclass
class Answer:
    text: str

    def shout(self):
        return self.text + {mark!r}

class Greeter(asyncdag.Actor):
    async def greet(self, name):
        return Answer({word!r} + " " + name)

    async def imports_for_itself(self):
        with LOCK:
            return PID == os.getpid()

    async def save(self, value):
        return pickle.dumps(value)
"""

USE = """
greeter = Greeter.remote()
graph = await asyncdag.compile(lambda name: greeter.greet.bind(name))
answer = await graph.execute("Ada")
(isinstance(answer, Answer), answer.shout())
"""

CELLS = {
    "import": "import os, pickle\nfrom dataclasses import dataclass\nfrom settings import LOCK, PID\nimport asyncdag",
    "define": DEFINE.format(word="Hello", mark="."),
    "use": USE,
    "picture": "old, first = graph, greeter\ngraph",
    "redefine": DEFINE.format(word="Goodbye", mark="!"),
    "use again": USE,
    "old": "(await old.execute('Bob')).shout()",
    "imported": "await greeter.imports_for_itself()",
    "rebound": "PID = 0\nawait Greeter.remote().imports_for_itself()",
    "saved": "pickle.loads(await first.save(Answer('Saved'))).shout()",
    "statistics": "await graph.statistics()",
    "end": "asyncdag.shutdown()",
}


def test_a_notebook_awaits_at_top_level_and_redefines_its_classes(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "settings.py").write_text("import os, threading\nLOCK, PID = threading.Lock(), os.getpid()\n")
    cells = {name: nbformat.v4.new_code_cell(source) for name, source in CELLS.items()}
    notebook = nbformat.v4.new_notebook(cells=list(cells.values()))
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)
    shown = {
        name: output.data
        for name, cell in zip(cells, notebook.cells, strict=True)
        for output in cell.outputs
        if output.output_type == "execute_result"
    }
    assert shown["use"]["text/plain"] == "(True, 'Hello Ada.')"
    assert shown["use again"]["text/plain"] == "(True, 'Goodbye Ada!')"
    assert shown["old"]["text/plain"] == "'Hello Bob.'"
    assert [shown[name]["text/plain"] for name in ("imported", "rebound", "saved")] == ["True", "False", "'Saved!'"]
    assert "Greeter.greet" in shown["picture"]["image/svg+xml"]
    assert "Greeter.greet  1" in shown["statistics"]["text/plain"]
