"""Forces a slow browser's race: its refresh crosses the server's update."""

from streamlit.proto.ForwardMsg_pb2 import ForwardMsg


def refresh_before_tidying_up(page):
    """The first timed refresh leaves before the browser has dropped the widgets that are gone."""

    def relay(browser):
        server, kinds, held = browser.connect_to_server(), [], []

        def from_server(message):
            kinds.append(ForwardMsg.FromString(message).WhichOneof("type"))
            if "auto_rerun" in kinds and (held or kinds[-1] == "script_finished"):
                held.append(message)
            else:
                browser.send(message)

        def from_browser(message):
            server.send(message)
            if held:
                server.on_message(browser.send)
            while held:
                browser.send(held.pop(0))

        server.on_message(from_server)
        browser.on_message(from_browser)

    page.route_web_socket("**/_stcore/stream", relay)
