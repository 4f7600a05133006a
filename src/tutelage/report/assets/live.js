// Following a run; follow.py has the other half. Only the overview reloads unasked, so nobody loses their place.

const POLL_MILLISECONDS = 1000;

function follower() {
  let stale = false;
  const reload = () => {
    choose({ scroll: scrollY, leftStamp: live.stamp });
    remember();
    location.reload();
  };
  const onclick = () => {
    choose({ paused: !stale && !state.paused });
    settle();
    if (stale) reload();
  };
  const button = el("button.live", { onclick });
  const settle = () => fill(button, stale ? "Show new steps" : state.paused ? "Paused: resume" : "Live: pause");

  function poll() {
    const script = el("script", { src: `${encodeURIComponent(live.beacon)}?${Date.now()}` });
    const polled = (event) => {
      script.remove();
      const gone = event.type === "error";
      // Without its beacon, a page that a reload did not change is a copy, which nothing will ever update.
      if (gone && state.leftStamp === live.stamp) return button.remove();
      stale = gone || Number(window.tutelageStamp) > Number(live.stamp);
      if (stale && !state.paused && state.tab === "overview") return reload();
      settle();
      setTimeout(poll, POLL_MILLISECONDS);
    };
    script.onload = script.onerror = polled;
    document.head.append(script);
  }

  setTimeout(poll, POLL_MILLISECONDS);
  return settle();
}
