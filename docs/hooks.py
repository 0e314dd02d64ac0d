"""Lays the site out as the repository is, so that the same relative links work in both."""

import logging
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
PUBLIC_MODULES = (
    "simstate",
    *(f"simstate.{x}" for x in ("control", "shapes", "rl", "train", "wrappers")),
    "simstate_envs",
)

_LINK_TO_SOURCE = re.compile(r"\]\(([\w./-]*(?:\.py|LICENSE))\)")
_log = logging.getLogger("mkdocs.hooks")


class SourcePage(File):
    """A page that shows a source file which another page links to."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Move the pages under `docs/`, and add the README, the changelog and linked source files."""
    paths = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
    for file in list(files):
        if file.src_dir == config.docs_dir and file.inclusion.is_included():
            files.remove(file)
            paths.append(ROOT / "docs" / file.src_uri)
    for path in paths:
        files.append(File.generated(config, _uri(path), abs_src_path=str(path)))

    pages = {path: path.read_text(encoding="utf-8") for path in paths if path.suffix == ".md"}
    for path in _linked_sources(pages):
        language = "python" if path.suffix == ".py" else "text"
        content = f"# {_uri(path)}\n\n````{language}\n{path.read_text(encoding='utf-8')}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(SourcePage.generated(config, _uri(path), content=content, inclusion=unlisted))
    return files


def on_post_build(config: MkDocsConfig) -> None:
    """Warn of each public name that the reference leaves out, which fails a strict build."""
    pages = (ROOT / "docs" / "reference").glob("*.md")
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    listed = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    handler = config.plugins["mkdocstrings"].get_handler("python")  # type: ignore[attr-defined]
    for module in PUBLIC_MODULES:
        for name in handler.collect(module, handler.get_options({})).exports:
            if f"{module}.{name}" not in listed:
                _log.warning(f"add the line '::: {module}.{name}' to a page in docs/reference/")


def _linked_sources(pages: dict[Path, str]) -> list[Path]:
    """Return the source files that pages link to. MkDocs reports those that do not exist."""
    targets = {
        Path(os.path.normpath(page.parent / link))
        for page, text in pages.items()
        for link in _LINK_TO_SOURCE.findall(text)
    }
    return sorted(target for target in targets if target.is_file())


def _uri(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()
