package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"keelson/internal/wake"
	"keelson/network/proxy/config"
)

// filePeriod is the time between two looks at the configuration file's size and date.
const filePeriod = 5 * time.Second

// A configChange ends a run of the proxy half, whose file now says something else.
type configChange struct{ next *config.Config }

func (configChange) Error() string {
	return "the proxy half's configuration file has changed, and takes effect at the next start"
}

// watchConfig returns a configChange once the file holds another configuration that this node can
// run. One that it cannot must not end the daemon, so it is logged and the present one stays.
func (p *Proxy) watchConfig(ctx context.Context, current *config.Config) error {
	if p.options.ConfigFile == "" {
		return nil
	}
	var seen, read string
	for wake.Sleep(ctx, filePeriod, nil) {
		// The file is read only after it has stayed the same for a period, since it may be half written.
		if now := stamp(p.options.ConfigFile); now != seen || now == read {
			seen = now
			continue
		}
		read = seen
		next, err := config.Load(p.options.ConfigFile)
		if err == nil && next.SameAs(current) {
			continue
		} else if err == nil {
			next.Master = current.Master
			err = p.canRun(ctx, next)
		}
		if err == nil {
			return configChange{next}
		} else if !errors.Is(err, context.Canceled) {
			slog.Error("The proxy half's configuration file has changed and cannot be used; the last good one stays in effect", "err", err)
		}
	}
	return nil
}

func (p *Proxy) canRun(ctx context.Context, cfg *config.Config) error {
	if _, err := p.prepare(cfg); err != nil {
		return err
	}
	_, err := chooseMode(ctx, cfg.Mode)
	return err
}

// stamp follows links, which is how a ConfigMap's volume changes.
func stamp(path string) string {
	info, err := os.Stat(path)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(info.Size(), info.ModTime().UnixNano())
}
