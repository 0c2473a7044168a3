package config

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"

	"github.com/spf13/pflag"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/kube-proxy/config/v1alpha1"
	netutils "k8s.io/utils/net"

	"keelson/internal/gates"
	"keelson/internal/version"
)

// A Command is kube-proxy's command line.
type Command struct {
	*Config
	// Each of these selects an action that replaces running the proxy.
	Help, Cleanup, InitOnly bool
	WriteConfigTo           string
	// VersionLine is the text to print, if --version was given.
	VersionLine string
	// Flags holds the value of each flag, without secrets.
	Flags map[string]string
	// Release is the release to behave as until the API server answers.
	Release *version.Current
}

// commandLine holds the flags that set no field of the configuration.
type commandLine struct {
	Command
	file, master, hostname, logFormat string
	verbosity                         int
	version                           version.Flags
}

// Parse reads kube-proxy's flags. As in kube-proxy, --config overrides the flags that set its fields, except those for
// the node's name and for logging.
func Parse(args []string) (*Command, error) {
	var line commandLine
	source := defaults()
	flags, fields, ignored := line.flags(&source)
	var err error
	if line.Flags, err = parseAndShow(flags, args); err != nil {
		return nil, err
	}
	for _, arg := range flags.Args() {
		if arg != "" { // which is what an unset variable in a manifest leaves
			return nil, fmt.Errorf("unexpected argument %q", arg)
		}
	}
	var ignoredVersion string
	line.Release, ignoredVersion = line.version.Current()
	if line.VersionLine = line.version.Output(line.Release); line.Help || line.VersionLine != "" {
		return &line.Command, nil
	}

	if line.file != "" {
		line.Config, err = Load(line.file)
	} else {
		line.Config, err = line.fromFlags(source)
	}
	if err != nil {
		return nil, err
	}
	if ignoredVersion != "" {
		line.Warnings = append(line.Warnings, ignoredVersion)
	}
	line.Master = line.master
	line.HostnameOverride = cmp.Or(line.hostname, line.HostnameOverride)
	if line.LogFormat = cmp.Or(line.logFormat, line.LogFormat); line.LogFormat != "text" && line.LogFormat != "json" {
		return nil, fmt.Errorf("--logging-format: got %q, want text or json", line.LogFormat)
	}
	if flags.Changed("v") {
		line.Verbosity = line.verbosity
	}
	flags.Visit(func(flag *pflag.Flag) {
		if ignored.Lookup(flag.Name) != nil && !slices.Contains(silentFlags, flag.Name) {
			line.Warnings = append(line.Warnings, fmt.Sprintf("--%s has no effect", flag.Name))
		} else if line.file != "" && fields.Lookup(flag.Name) != nil {
			line.Warnings = append(line.Warnings, fmt.Sprintf("--%s is ignored, since --config is given", flag.Name))
		}
	})
	return &line.Command, nil
}

func (line *commandLine) fromFlags(source v1alpha1.KubeProxyConfiguration) (*Config, error) {
	source.Mode = cmp.Or(source.Mode, "iptables")
	source.DetectLocalMode = cmp.Or(source.DetectLocalMode, "ClusterCIDR")
	source.NFTables.MasqueradeAll = source.IPTables.MasqueradeAll
	source.BindAddress = cmp.Or(plainIP(source.BindAddress), "0.0.0.0")
	source.HealthzBindAddress, source.MetricsBindAddress = plainIP(source.HealthzBindAddress), plainIP(source.MetricsBindAddress)
	c, err := validate(source, "")
	if err != nil {
		return nil, fmt.Errorf("the flags give a bad configuration: %w", err)
	}
	return c, nil
}

// plainIP drops the leading zeros of an address, which may have a port. Stock takes them as decimal.
func plainIP(text string) string {
	if ip := netutils.ParseIPSloppy(text); ip != nil {
		return ip.String()
	}
	if host, port, err := net.SplitHostPort(text); err == nil {
		return net.JoinHostPort(plainIP(host), port)
	}
	return text
}

// Usage lists the flags.
func Usage() string {
	source := defaults()
	flags, _, _ := new(commandLine).flags(&source)
	return flags.FlagUsages()
}

// flags returns all flags, and two subsets: those that set a field, and those that are accepted and ignored.
func (line *commandLine) flags(source *v1alpha1.KubeProxyConfiguration) (all, fields, ignored *pflag.FlagSet) {
	all = pflag.NewFlagSet("proxy", pflag.ContinueOnError)
	all.SetOutput(io.Discard)
	all.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	all.StringVar(&line.file, "config", "", "the KubeProxyConfiguration, which replaces the flags that set its fields")
	all.StringVar(&line.master, "master", "", "the API server's address, in place of the kubeconfig's")
	all.StringVar(&line.hostname, "hostname-override", "", "the Node's name, if it is not the host's")
	all.StringVar(&line.logFormat, "logging-format", "", "text or json")
	all.FuncP("v", "v", "how much to log, as a `level`; debug lines start at 4", func(text string) (err error) {
		line.verbosity, err = strconv.Atoi(text)
		return err
	})
	all.BoolVar(&line.Cleanup, "cleanup", false, "remove Keelson's rules and kube-proxy's, and exit")
	all.BoolVar(&line.InitOnly, "init-only", false, "set the sysctls that need full privileges, and exit")
	all.StringVar(&line.WriteConfigTo, "write-config-to", "", "write the configuration to this file, and exit")
	all.BoolVarP(&line.Help, "help", "h", false, "print this text, and exit")
	all.BoolFunc("version", `print the version and exit, in full with "raw"`, line.version.SetVersion)
	all.Func("kubernetes-release", version.PinUsage, line.version.SetPin)

	fields = fieldFlags(source)
	fields.Func("feature-gates", "sets featureGates", func(text string) error { return gates.Parse(text, &source.FeatureGates) })

	ignored = pflag.NewFlagSet("", pflag.ContinueOnError)
	ignored.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	for _, name := range append([]string{"healthz-port", "metrics-port", "proxy-port-range",
		"vmodule", "log-json-info-buffer-size", "log-text-info-buffer-size",
		"log_backtrace_at", "log_dir", "log_file", "log_file_max_size", "stderrthreshold", "alsologtostderrthreshold"}, silentFlags...) {
		ignored.String(name, "", "has no effect")
	}
	for _, name := range []string{"log-json-split-stream", "log-text-split-stream", "add_dir_header",
		"alsologtostderr", "logtostderr", "one_output", "skip_headers", "skip_log_headers", "legacy_stderr_threshold_behavior"} {
		ignored.Bool(name, false, "has no effect")
	}
	all.AddFlagSet(fields)
	all.AddFlagSet(ignored)
	return all, fields, ignored
}

// silentFlags are ignored without a warning, since they would make no difference to Keelson anyway.
var silentFlags = []string{"boot-id-file", "machine-id-file", "show-hidden-metrics-for-version", "log-flush-frequency"}

func fieldFlags(c *v1alpha1.KubeProxyConfiguration) *pflag.FlagSet {
	f := pflag.NewFlagSet("", pflag.ContinueOnError)
	bind(f.StringVar, "proxy-mode", "mode", (*string)(&c.Mode))
	bind(f.StringVar, "kubeconfig", "clientConnection.kubeconfig", &c.ClientConnection.Kubeconfig)
	bind(f.StringVar, "kube-api-content-type", "clientConnection.contentType", &c.ClientConnection.ContentType)
	bind(f.Float32Var, "kube-api-qps", "clientConnection.qps", &c.ClientConnection.QPS)
	bind(f.Int32Var, "kube-api-burst", "clientConnection.burst", &c.ClientConnection.Burst)
	bind(f.StringVar, "bind-address", "bindAddress", &c.BindAddress)
	bind(f.StringVar, "healthz-bind-address", "healthzBindAddress", &c.HealthzBindAddress)
	bind(f.StringVar, "metrics-bind-address", "metricsBindAddress", &c.MetricsBindAddress)
	bind(f.BoolVar, "bind-address-hard-fail", "bindAddressHardFail", &c.BindAddressHardFail)
	bind(f.BoolVar, "profiling", "enableProfiling", &c.EnableProfiling)
	bind(f.Int32Var, "oom-score-adj", "oomScoreAdj", c.OOMScoreAdj)
	bind(f.DurationVar, "config-sync-period", "configSyncPeriod", &c.ConfigSyncPeriod.Duration)
	bind(f.StringVar, "cluster-cidr", "clusterCIDR", &c.ClusterCIDR)
	bind(f.StringSliceVar, "nodeport-addresses", "nodePortAddresses", &c.NodePortAddresses)
	bind(f.StringVar, "detect-local-mode", "detectLocalMode", (*string)(&c.DetectLocalMode))
	bind(f.StringVar, "pod-bridge-interface", "detectLocal.bridgeInterface", &c.DetectLocal.BridgeInterface)
	bind(f.StringVar, "pod-interface-name-prefix", "detectLocal.interfaceNamePrefix", &c.DetectLocal.InterfaceNamePrefix)
	bind(f.BoolVar, "masquerade-all", "masqueradeAll, for every mode", &c.IPTables.MasqueradeAll)
	bind(f.Int32Var, "iptables-masquerade-bit", "iptables.masqueradeBit", c.IPTables.MasqueradeBit)
	bind(f.BoolVar, "iptables-localhost-nodeports", "iptables.localhostNodePorts", c.IPTables.LocalhostNodePorts)
	bind(f.DurationVar, "iptables-sync-period", "iptables.syncPeriod", &c.IPTables.SyncPeriod.Duration)
	bind(f.DurationVar, "iptables-min-sync-period", "iptables.minSyncPeriod", &c.IPTables.MinSyncPeriod.Duration)
	bind(f.DurationVar, "ipvs-sync-period", "ipvs.syncPeriod", &c.IPVS.SyncPeriod.Duration)
	bind(f.DurationVar, "ipvs-min-sync-period", "ipvs.minSyncPeriod", &c.IPVS.MinSyncPeriod.Duration)
	bind(f.StringVar, "ipvs-scheduler", "ipvs.scheduler", &c.IPVS.Scheduler)
	bind(f.StringSliceVar, "ipvs-exclude-cidrs", "ipvs.excludeCIDRs", &c.IPVS.ExcludeCIDRs)
	bind(f.BoolVar, "ipvs-strict-arp", "ipvs.strictARP", &c.IPVS.StrictARP)
	bind(f.DurationVar, "ipvs-tcp-timeout", "ipvs.tcpTimeout", &c.IPVS.TCPTimeout.Duration)
	bind(f.DurationVar, "ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout", &c.IPVS.TCPFinTimeout.Duration)
	bind(f.DurationVar, "ipvs-udp-timeout", "ipvs.udpTimeout", &c.IPVS.UDPTimeout.Duration)
	bind(f.Int32Var, "conntrack-max-per-core", "conntrack.maxPerCore", c.Conntrack.MaxPerCore)
	bind(f.Int32Var, "conntrack-min", "conntrack.min", c.Conntrack.Min)
	bind(f.DurationVar, "conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout", &c.Conntrack.TCPEstablishedTimeout.Duration)
	bind(f.DurationVar, "conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout", &c.Conntrack.TCPCloseWaitTimeout.Duration)
	bind(f.BoolVar, "conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal", &c.Conntrack.TCPBeLiberal)
	bind(f.DurationVar, "conntrack-udp-timeout", "conntrack.udpTimeout", &c.Conntrack.UDPTimeout.Duration)
	bind(f.DurationVar, "conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout", &c.Conntrack.UDPStreamTimeout.Duration)
	return f
}

// bind defines a flag whose default is what its field holds.
func bind[T any](define func(*T, string, T, string), name, field string, value *T) {
	define(value, name, *value, "sets "+field)
}
