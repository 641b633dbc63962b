import gc
import weakref

from slimgrad.diagnostics.health import idle_stats
from slimgrad.integrations.loggers import Feed, feed_trainer


class Trainer:
    def log(self, logs):
        self.logs = logs

    def stats(self):
        return idle_stats()


def test_the_latest_feed_serves_a_trainer_and_does_not_keep_it_alive():
    trainer = Trainer()
    for counts in True, False:
        feed_trainer(trainer, Feed(trainer.stats, counts))
    trainer.log({"loss": 1.0})
    assert trainer.logs == {"loss": 1.0, "slimgrad/wait_share": 0.0}
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
