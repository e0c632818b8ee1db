"""MkDocs hooks that add what lies outside docs/: the README, changelog, notebooks and linked files.

Pages link by the paths of the repository, so that they can be read there too.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]
DOCS, README = ROOT / "docs", ROOT / "README.md"
OUTSIDE = {README: "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")
BRITISH = re.compile(r"\b(\w{3,}[^\Wwaeiou]i|\w+y)s(e[dsr]?|ers|ing|ations?)\b")


def uri_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path.suffix == ".ipynb":
        return f"notebooks/{path.stem}.md"
    return OUTSIDE.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def listing(path: Path) -> str:
    """A file, or the files of a folder."""
    text = f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT).as_posix()}`\n"
    for file in sorted(path.glob("[!_]*.*")) if path.is_dir() else [path]:
        text += f"\n## `{file.name}`\n" * path.is_dir()
        text += f"\n````{file.suffix[1:]}\n{file.read_text('utf-8')}````\n"
    return text


def on_files(files: Files, config: Any) -> None:
    pages: dict[str, Any] = {uri: path.read_text("utf-8") for path, uri in OUTSIDE.items()}
    for page in README, *DOCS.rglob("*.md"):
        for link in LINK.findall(page.read_text("utf-8")):
            target = (page.parent / link).resolve()
            if not target.exists() or target.is_relative_to(DOCS) or uri_of(target) in pages:
                continue
            if target.suffix == ".ipynb":
                text, made = MarkdownExporter().from_filename(target, {"unique_key": target.stem})
                pages |= {f"notebooks/{name}": x for name, x in made["outputs"].items()}
            pages[uri_of(target)] = text if target.suffix == ".ipynb" else listing(target)
    for uri, content in pages.items():
        files.append(File.generated(config, uri, content=content))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def moved(link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        return os.path.relpath(uri_of(target), Path(uri).parent) if target.exists() else link[0]

    uri = page.file.src_uri
    is_outside = uri in OUTSIDE.values() or uri.startswith("notebooks/")
    folder = ((ROOT if is_outside else DOCS) / uri).parent
    return markdown if uri.startswith("source/") else LINK.sub(moved, markdown)


def on_post_build(config: Any) -> None:
    """Lets a search for "normalization" find "normalisation"."""
    path = Path(config.site_dir, "search", "search_index.json")
    index = json.loads(path.read_text("utf-8"))
    for section in index["docs"]:
        words = BRITISH.findall(f"{section['title']} {section['text']}")
        section["text"] += "".join(sorted({f" {stem}z{ending}" for stem, ending in words}))
    path.write_text(json.dumps(index), "utf-8")
