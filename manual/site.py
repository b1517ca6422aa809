"""MkDocs hooks that add files from outside docs/ to the site.

The pages link to the leaderboards, the examples and source files by relative paths, which work in the repository. These
hooks put each such file into the site, and point the link there. A link to a missing file still fails a strict build.
"""

import posixpath
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # MkDocs loads this file by its path

from manual.markup import code_block  # noqa: E402

_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")
_COPIED_AS_THEY_ARE = (".md", ".png", ".svg", ".ipynb")
_repository_paths: dict[str, str] = {}  # by the path in the site


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds every file that can be reached from the pages by following links."""
    _repository_paths.clear()
    _repository_paths.update({page.src_uri: f"docs/{page.src_uri}" for page in files.documentation_pages()})
    unread = list(_repository_paths.values())
    while unread:
        page = unread.pop()
        for link in _RELATIVE_LINK.findall((ROOT / page).read_text(encoding="utf-8")):
            target = _resolved(page, link)
            if target.startswith("docs/") or _site_path(target) in _repository_paths or not (ROOT / target).is_file():
                continue
            _repository_paths[_site_path(target)] = target
            files.append(_site_file(target, config))
            if target.endswith(".md"):
                unread.append(target)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Points each relative link to its file's place in the site."""
    source = _repository_paths[page.file.src_uri]
    if not source.endswith(".md"):
        return markdown
    folder = posixpath.dirname(page.file.src_uri) or "."
    return _RELATIVE_LINK.sub(lambda link: posixpath.relpath(_site_path(_resolved(source, link[0])), folder), markdown)


def _resolved(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _site_path(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return path if path.endswith(_COPIED_AS_THEY_ARE) else f"source/{path.lstrip('.')}.md"


def _site_file(path: str, config: MkDocsConfig) -> File:
    if path.endswith(_COPIED_AS_THEY_ARE):
        return File.generated(config, _site_path(path), abs_src_path=str(ROOT / path))
    return File.generated(config, _site_path(path), content=f"# `{path}`\n\n{code_block(ROOT / path)}\n")
