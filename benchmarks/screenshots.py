"""Takes the pictures in docs/images from the demo: `make screenshots`."""

from pathlib import Path

from tests.support.browser import chromium, visiting
from tests.support.processes import serving

IMAGES = Path(__file__).parents[1] / "docs" / "images"
# For each set of the demo's flags: the picture, the page's query, the theme and the height.
PICTURES = {
    (): [
        ("overview-light", "", "light", 960),
        ("overview-dark", "", "dark", 960),
        ("phone", "?only=deployment:chat&end=now", "light", 844),
        ("deprecations", "?tab=deprecations", "light", 800),
    ],
    ("--servers", 64, "--ranks", 8): [("512-ranks", "", "dark", 1500)],
}


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    with chromium() as browser:
        for flags, pictures in PICTURES.items():
            with serving("demo", *flags) as demo:
                for name, query, theme, height in pictures:
                    viewport = {"width": 390 if name == "phone" else 1440, "height": height}
                    with visiting(browser, demo.url + query, color_scheme=theme, viewport=viewport) as visit:
                        visit.page.wait_for_selector(".plot canvas")
                        visit.page.wait_for_timeout(3000)
                        visit.page.screenshot(path=IMAGES / f"{name}.png")


if __name__ == "__main__":
    main()
