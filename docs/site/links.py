"""A MkDocs hook that gives a page to each file of the repository that a guide links to.

The guides link to the README, to examples and to source files by relative paths, which work in a
checkout. The site holds only Markdown from docs/, so those files get pages under source/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
# Code is matched first, so that nothing in it is taken for a link.
LINK = re.compile(r"^```.*?^```|`[^`\n]*`|(?<=]\()(?P<path>[^):#\s]+)(?=[)#])", re.S | re.M)


def origin(uri):
    """The file in the repository that a page is made from."""
    if not uri.startswith("source/"):
        return f"docs/{uri}"
    return uri.removeprefix("source/").removesuffix(".md")


def destination(path, page):
    """The page for a link on `page`. A missing file gets none, so that MkDocs reports the link."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(origin(page)), path))
    if not (ROOT / target).exists():
        return None
    if target.startswith("docs/") and target.endswith((".md", ".png", ".svg")):
        return target.removeprefix("docs/")
    return f"source/{target}.md"


def content(name):
    path = ROOT / name
    if path.is_dir():
        inside = sorted(each.name for each in path.iterdir() if each.suffix in (".py", ".md"))
        return f"# `{name}`\n\n" + "".join(f"- [`{n}`]({path.name}/{n})\n" for n in inside)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n````{path.suffix[1:]}\n{text}````\n"


def on_files(files, config):
    unread = list(files.documentation_pages())
    while unread:
        page = unread.pop()
        if page.src_uri.startswith("source/") and page.content_string.startswith("---"):
            continue  # It is code.
        for found in LINK.finditer(page.content_string):
            uri = found["path"] and destination(found["path"], page.src_uri)
            if uri and uri not in files.src_uris:
                unread.append(File.generated(config, uri, content=content(origin(uri))))
                files.append(unread[-1])
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri

    def relinked(found):
        line = markdown.rfind("\n", 0, found.start()) + 1
        if not found["path"] and markdown.startswith("|", line):
            # GitHub needs a bar escaped in a table's code, but MkDocs would show the backslash.
            return found[0].replace("\\|", "|")
        uri = found["path"] and destination(found["path"], here)
        return posixpath.relpath(uri, posixpath.dirname(here) or ".") if uri else found[0]

    return LINK.sub(relinked, markdown)
