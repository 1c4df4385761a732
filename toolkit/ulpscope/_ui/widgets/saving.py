"""The row of controls that saves a panel's file."""

from collections.abc import Callable

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError

from .panel import error_notice, notice


class SaveRow(w.Box):
    """`save(name, overwrite)` writes the file, and returns what to tell the user."""

    def __init__(self, label: str, name: str, save: Callable[[str, bool], str]) -> None:
        self._save = save
        self.file = w.Text(name, description="File", style={"description_width": "75px"})
        self.button = w.Button(description=label, layout={"width": "auto"})
        self.overwrite = w.Checkbox(description="Overwrite", indent=False, layout={"width": "110px"})
        self.status = w.HTML()
        super().__init__(
            [self.file, self.button, self.overwrite, self.status], layout={"flex_flow": "row wrap"}
        )
        self.button.on_click(lambda _: self._clicked())

    def _clicked(self) -> None:
        self.status.value = notice("Saving...")
        try:
            self.status.value = notice(self._save(self.file.value.strip(), self.overwrite.value))
            self.overwrite.value = False
        except UlpscopeError as error:
            self.status.value = notice(
                str(error).replace("give overwrite=True", "tick Overwrite"), error=True
            )
        except Exception as error:
            self.status.value = error_notice(error)
