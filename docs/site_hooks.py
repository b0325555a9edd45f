"""Makes the README the site's first page, and copes with links that leave docs/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"\[([^\]]+)\]\((?!https?:|#)([^)#]+)(#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    content = LINK.sub(lambda link: f"[{link[1]}](../{link[2]}{link[3] or ''})", readme)
    files.append(File.generated(config, "index.md", content=content.replace("](../docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """The site has only the manual, so a link to another file becomes that file's path."""

    def follow(link: re.Match[str]) -> str:
        target = ((DOCS / page.file.src_uri).parent / link[2]).resolve()
        if target.is_relative_to(DOCS) or not target.exists():
            return link[0]
        if target == ROOT / "README.md":
            return f"[{link[1]}]({'../' * page.file.src_uri.count('/')}index.md{link[3] or ''})"
        path = target.relative_to(ROOT).as_posix()
        return f"`{path}`" if link[1].strip("`") in path else f"{link[1]} (`{path}`)"

    return LINK.sub(follow, markdown)
