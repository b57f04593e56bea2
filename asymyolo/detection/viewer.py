"""A window for `--view-img`. It is Tk's, as the build of OpenCV that runs on servers has no windows."""

from typing import Any

import numpy as np
from PIL import Image

from asymyolo.utils.errors import first_line, log


class Viewer:
    """One window a title. `closed` is set by q, Escape or a window's close button."""

    def __init__(self) -> None:
        self.closed = False
        self.root: Any = None
        self.panels: dict[str, Any] = {}
        try:
            import tkinter

            self.root = tkinter.Tk()
        except ImportError:
            log.warning("--view-img needs Python's tkinter (on Debian, python3-tk); going on with no window")
        except tkinter.TclError as error:
            log.warning(f"--view-img: there is no display ({first_line(error)}); going on with no window")
        else:
            self.root.withdraw()

    def _open(self, title: str) -> Any:
        import tkinter

        window = tkinter.Toplevel(self.root)
        window.title(title)
        window.protocol("WM_DELETE_WINDOW", self._on_close)
        for key in ("q", "<Escape>"):
            window.bind(key, self._on_close)
        panel = tkinter.Label(window, borderwidth=0)
        panel.pack()
        return panel

    def _on_close(self, _: object = None) -> None:
        self.closed = True

    def show(self, title: str, picture: np.ndarray) -> None:
        if self.root is None:
            return
        from PIL import ImageTk

        if title not in self.panels:
            self.panels[title] = self._open(title)
        image, panel = Image.fromarray(picture[..., ::-1]), self.panels[title]
        image.thumbnail((0.9 * self.root.winfo_screenwidth(), 0.9 * self.root.winfo_screenheight()))
        panel.photo = ImageTk.PhotoImage(image, master=self.root)  # Tk keeps no reference of its own
        panel.configure(image=panel.photo)
        self.root.update()

    def close(self) -> None:
        if self.root is not None:
            self.panels.clear()
            self.root.destroy()
