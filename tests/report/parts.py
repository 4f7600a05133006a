"""Finding things on the page."""


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True, include_hidden=True))


def cells(page):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(".verdict tbody tr").all()]


def number(text):
    return float(text.replace("\u2212", "-").replace(",", "").removesuffix("%"))
