package proxy

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"

	"keelson/network/proxy/service"
)

// A row is one frontend in the output of `keelson services`.
type row struct {
	Service  string           `json:"service"`
	Address  netip.AddrPort   `json:"address"`
	Protocol string           `json:"protocol"`
	Mode     string           `json:"mode"`
	Backends []netip.AddrPort `json:"backends"`
}

// Services lists the frontends and backends that the kernel has, in any mode.
func Services(ctx context.Context, args []string, out io.Writer) error {
	flags := newFlags("services", "List each Service address and its backends, as the kernel has them.")
	format := flags.StringP("output", "o", "table", "table or json")
	if done, err := flags.parse(args, out); done {
		return err
	}
	if *format != "table" && *format != "json" {
		return fmt.Errorf("services: --output: got %q, want table or json", *format)
	}
	rows := []row{}
	for _, m := range modes() {
		listings, err := m.open(service.Settings{}).List(ctx)
		if err != nil {
			return fmt.Errorf("read the rules of mode %s: %w", m.name, err)
		}
		for _, l := range listings {
			rows = append(rows, row{l.Service, netip.AddrPortFrom(l.IP, l.Port), strings.ToUpper(l.Protocol.String()), m.name, append([]netip.AddrPort{}, l.Backends...)})
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return strings.Compare(a.Service, b.Service) })
	if *format == "json" {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(rows)
	}
	return printTable(out, rows)
}

func printTable(out io.Writer, rows []row) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, "SERVICE\tADDRESS\tMODE\tBACKENDS") // Flush reports any failure
	for _, r := range rows {
		address := r.Address.String()
		if r.Address.Addr().IsUnspecified() {
			address = fmt.Sprintf("node(%s):%d", service.FamilyOf(r.Address.Addr()), r.Address.Port())
		}
		var backends []string
		for _, backend := range r.Backends {
			backends = append(backends, backend.String())
		}
		_, _ = fmt.Fprintf(table, "%s\t%s/%s\t%s\t%s\n", cmp.Or(r.Service, "-"), address, r.Protocol, r.Mode, cmp.Or(strings.Join(backends, ","), "<none>"))
	}
	return table.Flush()
}
