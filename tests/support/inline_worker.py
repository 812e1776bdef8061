"""The server's worker, run in the test's own process.

It is the real code, and its messages are pickled as usual. A child process would spend a second
on imports for each test, and three if it needs a tokenizer.
"""

import pickle

from tokentape.app.worker_process import Answers, WorkerProcess


def sent(value):
    return pickle.loads(pickle.dumps(value))


class InlineWorker(WorkerProcess):
    _answers = None

    def stop(self):
        super().stop()
        if self._answers and "database" in vars(self._answers):
            self._answers.database.close()

    def _ask(self, request):
        if self._background:
            return super()._ask(request)
        self._answers = self._answers or Answers(sent(self._settings))
        return sent(self._answers.to(sent(request)))
