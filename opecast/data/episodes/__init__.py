"""Tables with a row for each step of each episode."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"log": ["EpisodeLog", "build_episode_log"], "tables": ["read_episode_log"]}
)
