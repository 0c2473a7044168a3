package diagnose

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/internal/netns"
	"keelson/internal/nfnl"
)

// mayRedirect reports whether a network namespace has nat rules of its own for what it sends. Those of
// a mesh hand every connection to a sidecar, which takes it whether or not it can pass it on.
func mayRedirect(ctx context.Context, namespace string) (may bool, _ error) {
	err := netns.Do(namespace, func() error {
		// The legacy variant has a table only in a namespace that has used it.
		for _, file := range []string{"ip_tables_names", "ip6_tables_names"} {
			names, err := os.ReadFile("/proc/thread-self/net/" + file)
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			may = may || slices.Contains(strings.Fields(string(names)), "nat")
		}
		chains, err := nfnl.NATChains(ctx, unix.NF_INET_LOCAL_OUT)
		if may = may || len(chains) > 0; errors.Is(err, nfnl.ErrAbsent) {
			return nil
		}
		return err
	})
	return may, err
}
