// Package services owns `keelson services`, which prints the Service rules that it reads from the kernel.
package services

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

	"keelson/cmd/keelson/internal/subcommand"
	"keelson/internal/ipfamily"
	"keelson/network/proxy"
)

// A row is one frontend in the output of `keelson services`.
type row struct {
	Service  string           `json:"service"`
	Address  netip.AddrPort   `json:"address"`
	Protocol string           `json:"protocol"`
	Mode     string           `json:"mode"`
	Backends []netip.AddrPort `json:"backends"`
}

// Main lists the frontends and backends that the kernel has, in any mode.
func Main(ctx context.Context, args []string, out io.Writer) error {
	flags := subcommand.NewFlagSet("services")
	format := flags.StringP("output", "o", "table", "table or json")
	if done, err := subcommand.Parse(flags, "List each Service address and its backends, as the kernel has them.", args, out); done {
		return err
	}
	if *format != "table" && *format != "json" {
		return fmt.Errorf("services: --output: got %q, want table or json", *format)
	}
	listings, err := proxy.List(ctx)
	if err != nil {
		return err
	}
	return write(out, *format, listings)
}

func write(out io.Writer, format string, listings []proxy.Listing) error {
	rows := []row{}
	for _, l := range listings {
		rows = append(rows, row{l.Service, netip.AddrPortFrom(l.IP, l.Port), strings.ToUpper(l.Protocol.String()), l.Mode, append([]netip.AddrPort{}, l.Backends...)})
	}
	slices.SortStableFunc(rows, func(a, b row) int { return strings.Compare(a.Service, b.Service) })
	if format == "json" {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(rows)
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, "SERVICE\tADDRESS\tMODE\tBACKENDS") // Flush reports any failure
	for _, r := range rows {
		address := r.Address.String()
		if r.Address.Addr().IsUnspecified() {
			address = fmt.Sprintf("node(%s):%d", ipfamily.Of(r.Address.Addr()), r.Address.Port())
		}
		var backends []string
		for _, backend := range r.Backends {
			backends = append(backends, backend.String())
		}
		_, _ = fmt.Fprintf(table, "%s\t%s/%s\t%s\t%s\n", cmp.Or(r.Service, "-"), address, r.Protocol, r.Mode, cmp.Or(strings.Join(backends, ","), "<none>"))
	}
	return table.Flush()
}
