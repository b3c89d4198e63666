"""The key to a gang's server. It never leaves the first node but for a call of that server."""

import secrets
import threading
import time
from urllib.parse import urlsplit

from weightline.base.http_calls import get_directly
from weightline.base.secrets import basic_header, declare_secrets
from weightline.runtime.worker.gang_guard import digest_of


class GangKey:
    def __init__(self) -> None:
        declare_secrets([key := secrets.token_hex(32)])
        self._login = f"gang:{key}"
        self.digest = digest_of(basic_header(self._login).encode())

    def added_to(self, url: str) -> str:
        return url.replace("://", f"://{self._login}@", 1)

    def keep_calling(self, url: str, path: str, pause: float) -> None:
        """For as long as this process lives, which is how the server's node knows that it does."""
        headers = {"Authorization": basic_header(self._login)}

        def call() -> None:
            while True:
                get_directly(urlsplit(url).netloc, path, headers)
                time.sleep(pause)

        threading.Thread(target=call, daemon=True).start()
