"""A program for the tests to drive. It prints what it receives, one JSON list a line."""

import json
import tkinter

root = tkinter.Tk()
root.geometry("900x600+700+300")
root.configure(background="white")


def report(*event):
    print(json.dumps(event), flush=True)


def show_text(_):
    report("text", field.get("1.0", "end-1c"))
    field.delete("1.0", "end")
    return "break"


magenta = {"background": "#ff00ff", "activebackground": "#ff00ff", "borderwidth": 0, "highlightthickness": 0}
button = tkinter.Button(root, command=lambda: (field.focus_force(), report("button")), **magenta)
button.place(x=611, y=47, width=12, height=12)
field = tkinter.Text(root)
field.place(x=20, y=100, width=860, height=180)
field.bind("<F5>", show_text)
field.bind("<Control-Shift-T>", lambda _: report("shortcut"))
canvas = tkinter.Canvas(root, background="#00ffff", highlightthickness=0)
canvas.place(x=0, y=300, width=900, height=300)
canvas.bind(
    "<ButtonPress>", lambda event: report("press", event.num, event.x_root, event.y_root, event.state)
)
canvas.bind("<Double-Button-1>", lambda _: report("double"))
canvas.bind("<ButtonRelease>", lambda event: report("release", event.num, event.x_root, event.y_root))
canvas.bind("<B1-Motion>", lambda _: report("dragging"))
root.wait_visibility()
root.update()
report("ready")
root.mainloop()
