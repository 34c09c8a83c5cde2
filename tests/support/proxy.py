"""A loopback proxy in front of a test's own database server, to break the network between them."""

import contextlib
import socket
import threading

import sqlalchemy

# PostgreSQL's CommandComplete message. The request may be a prepared statement, with no text.
_COMMITTED = b"C\x00\x00\x00\x0bCOMMIT\x00"
# MySQL's request. Its reply looks like any other.
_COMMIT = b"\x03COMMIT"


class _Line:
    """A client's connection, and ours to the server for it."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent = False
        self.on_commit = None
        self.is_committing = False

    def cut(self):
        for end in self.client, self.server:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Passes everything on until told otherwise. Clients connect to `url`."""

    def __init__(self, database_url):
        target = sqlalchemy.make_url(database_url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._server_port = target.port
        self.port = self._listener.getsockname()[1]
        if target.get_backend_name() == "mysql":  # The traps must be able to read the traffic.
            target = target.update_query_dict({"ssl_disabled": "true"})
        self.url = target.set(port=self.port).render_as_string(hide_password=False)
        self.refused = 0
        self.lost_replies = 0
        self._lines = set()
        self._traps = []
        self._lock = threading.Lock()
        self._refusing = self._closed = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        # This ends the accept, unless a client that connects again has just done so.
        with contextlib.suppress(ConnectionError):
            socket.create_connection(("127.0.0.1", self.port)).close()
        self.cut()
        self.heal()

    @property
    def has_trap(self):
        return bool(self._traps)

    def cut(self):
        """Close every connection. New ones work."""
        for line in list(self._lines):
            line.cut()

    def refuse(self):
        """Close every connection, and new ones too until `heal`."""
        self._refusing = True
        self.cut()

    def stall(self):
        """Hold back all traffic, also of new connections. `heal` delivers it late."""
        self._flowing.clear()

    def silence(self):
        """Drop the traffic of today's connections for ever, as a firewall that forgot them does.

        Neither end learns that the other has closed. New connections work.
        """
        for line in list(self._lines):
            line.silent = True

    def heal(self):
        self._refusing = False
        self._flowing.set()

    def when(self, marker, action):
        """Call `action` once, before passing on the next data with `marker` in it."""
        return self._trap(marker, lambda line, sprung: (action(), sprung.set()))

    def lose_commit_reply(self, after=b""):
        """Let the transaction that next carries `after` commit, but cut its line unanswered."""
        return self._trap(after, lambda line, sprung: setattr(line, "on_commit", sprung.set))

    def _trap(self, marker, spring):
        """Returns an event that is set once the fault has happened."""
        sprung = threading.Event()
        with self._lock:
            self._traps.append((marker, lambda line: spring(line, sprung)))
        return sprung

    def _accept(self):
        with self._listener:
            while not self._closed:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client:
            if self._refusing or self._closed:
                self.refused += 1
                return
            with socket.create_connection(("127.0.0.1", self._server_port)) as server:
                line = _Line(client, server)
                self._lines.add(line)
                if self._refusing:
                    line.cut()
                replies = threading.Thread(target=self._pump, args=[line, server, client])
                replies.daemon = True
                replies.start()
                self._pump(line, client, server)
                replies.join()
                self._lines.discard(line)

    def _pump(self, line, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._flowing.wait()
                if self._traps and not line.silent:
                    self._spring(line, data)
                if source is line.client:
                    line.is_committing = data.endswith(_COMMIT)
                elif line.on_commit and (_COMMITTED in data or line.is_committing):
                    self.lost_replies += 1
                    line.on_commit()
                    break
                if not line.silent:
                    sink.sendall(data)
        self._flowing.wait()
        if not line.silent:
            line.cut()

    def _spring(self, line, data):
        with self._lock:
            due = [trap for trap in self._traps if trap[0] in data]
            self._traps = [trap for trap in self._traps if trap not in due]
        for _, spring in due:
            spring(line)
