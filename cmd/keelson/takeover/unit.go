package takeover

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"keelson/internal/shell"
	"keelson/internal/textfile"
)

const (
	unitName = "kubelet.service"
	// dropInFile is read last, even after the override.conf of "systemctl edit". No package owns it.
	dropInFile  = "/etc/systemd/system/" + unitName + ".d/zz-keelson.conf"
	maxFileSize = 1 << 20
)

var errNoKubeletInUnit = errors.New("the ExecStart of " + unitName + " does not name a kubelet")

// A unit is how systemd starts the kubelet, apart from Keelson's drop-in.
type unit struct {
	// ExecStart is wrapper, program and arguments, as they are written. program is the kubelet, and wrapper is empty
	// if systemd runs that itself.
	wrapper, program, arguments string
	// inScript is true if the kubelet's command is part of one argument of the wrapper, as after "sh -c".
	inScript         bool
	workingDir       string
	environment      []string
	environmentFiles []string
	// filtersAddresses is true if the unit has an IPAddressDeny.
	filtersAddresses bool
}

// parseUnit reads the output of "systemctl cat", where a comment names each file.
func parseUnit(text string) (*unit, error) {
	u := &unit{workingDir: "/"}
	var section, pending, start string
	var ours bool
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(strings.TrimPrefix(line, "\ufeff"))
		if path, ok := strings.CutPrefix(line, "# /"); ok && (strings.HasSuffix(path, ".service") || strings.Contains(path, "service.d/")) {
			ours = filepath.Base(path) == filepath.Base(dropInFile)
		}
		if ours || strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";") {
			continue
		}
		if part, continues := strings.CutSuffix(line, `\`); continues {
			pending += part + " "
			continue
		}
		if line, pending = pending+line, ""; strings.HasPrefix(line, "[") {
			section = line
		} else if key, value, ok := strings.Cut(line, "="); ok && section == "[Service]" {
			if key, value = strings.TrimSpace(key), strings.TrimSpace(value); key == "ExecStart" {
				start = value
			} else {
				u.set(key, value)
			}
		}
	}
	from, to := locateKubelet(start)
	if to == 0 {
		return nil, fmt.Errorf("%w: %q", errNoKubeletInUnit, start)
	}
	u.program = start[from:to]
	if from > 0 && to < len(start) && start[from-1] == start[to] && !unicode.IsSpace(rune(start[to])) {
		from, to = from-1, to+1 // its quotes
	}
	u.wrapper, u.arguments = start[:from], strings.TrimSpace(start[to:])
	if strings.Trim(u.wrapper, "-+!") == "" {
		u.wrapper = ""
	}
	u.inScript = u.wrapper != "" && !slices.Contains(words(start), u.program)
	return u, nil
}

// locateKubelet returns where an ExecStart names the kubelet's program, or zeros. A wrapper's own arguments may name a
// folder or a file of settings "kubelet", or have that word for a tag, so an executable file is preferred.
func locateKubelet(start string) (from, to int) {
	prefix := len(start) - len(strings.TrimLeft(start, "-+!@:"))
	if strings.ContainsAny(start[:prefix], "@:") {
		return 0, 0 // these change the meaning of the arguments
	}
	const bare, missing, executable = 1, 2, 3
	best := 0
	for _, at := range regexp.MustCompile(`[^\s"';&|]+`).FindAllStringIndex(start[prefix:], -1) {
		word := start[prefix+at[0] : prefix+at[1]]
		if filepath.Base(word) != "kubelet" || strings.ContainsAny(word, ":$%") {
			continue
		}
		info, err := os.Stat(word)
		switch absolute := filepath.IsAbs(word); {
		case at[0] == 0:
			return prefix, prefix + at[1]
		case absolute && err == nil && (info.IsDir() || info.Mode()&0o111 == 0):
		case absolute && err == nil && best == executable:
			return 0, 0 // a script that names it twice may be copying or comparing it
		case absolute && err == nil:
			from, to, best = prefix+at[0], prefix+at[1], executable
		case absolute && best < missing:
			from, to, best = prefix+at[0], prefix+at[1], missing
		case word == "kubelet" && best < bare:
			from, to, best = prefix+at[0], prefix+at[1], bare
		}
	}
	return from, to
}

func (u *unit) set(key, value string) {
	// An empty value clears a list.
	extend := func(list []string, more ...string) []string {
		if value == "" {
			return nil
		}
		return append(list, more...)
	}
	switch key {
	case "IPAddressDeny":
		u.filtersAddresses = value != ""
	case "WorkingDirectory":
		u.workingDir = filepath.Join("/", strings.TrimPrefix(value, "-"))
	case "Environment":
		u.environment = extend(u.environment, words(value)...)
	case "EnvironmentFile":
		u.environmentFiles = extend(u.environmentFiles, value)
	}
}

// args returns the arguments that the next start would have.
func (u *unit) args() ([]string, error) {
	values := map[string]string{}
	for _, assignment := range u.environment {
		name, value, _ := strings.Cut(assignment, "=")
		values[name] = value
	}
	for _, file := range u.environmentFiles {
		path, optional := strings.CutPrefix(file, "-")
		text, err := textfile.Read(path, maxFileSize)
		if err != nil && (!optional || !errors.Is(err, fs.ErrNotExist)) {
			return nil, fmt.Errorf("EnvironmentFile of %s: %w", unitName, err)
		}
		readEnvironment(string(text), values)
	}
	if !u.inScript {
		return expandLine(u.arguments, values), nil
	}
	for _, word := range expandLine(u.wrapper+u.program+" "+u.arguments, values) {
		for _, command := range shell.Commands(word, values) {
			if i := slices.Index(command, u.program); i >= 0 {
				return command[i+1:], nil
			}
		}
	}
	return nil, errNoKubeletInUnit
}

// expandLine splits a part of ExecStart into words, and replaces its variables as systemd does.
func expandLine(text string, values map[string]string) (args []string) {
	braced := regexp.MustCompile(`\$\$|\$\{\w+\}`)
	for _, word := range words(text) {
		if name, ok := strings.CutPrefix(word, "$"); ok && !strings.ContainsAny(name, "{$") {
			args = append(args, words(values[name])...)
			continue
		}
		args = append(args, braced.ReplaceAllStringFunc(word, func(reference string) string {
			if reference == "$$" {
				return "$"
			}
			return values[strings.Trim(reference, "${}")]
		}))
	}
	return args
}

// hidesArgs reports whether only the running process shows its arguments, given those that the unit seems to have.
// systemd's specifiers, and a script's variables, have values that the unit does not show. A wrapper may add flags.
func (u *unit) hidesArgs(seeming, running []string) bool {
	lacking := slices.ContainsFunc(seeming, func(arg string) bool { return !slices.Contains(running, arg) })
	return strings.Contains(u.arguments, "%") || u.inScript || u.wrapper != "" && !lacking
}

// readEnvironment adds a file's assignments. A quoted value may span lines.
func readEnvironment(text string, values map[string]string) {
	text = strings.NewReplacer("\\\r\n", "", "\\\n", "", "\r\n", "\n").Replace(text)
	assignment := regexp.MustCompile(`(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|(.*))`)
	unescape := strings.NewReplacer(`\"`, `"`, `\\`, `\`, `\$`, `$`)
	for _, match := range assignment.FindAllStringSubmatch(text, -1) {
		values[match[1]] = unescape.Replace(match[2]) + match[3] + strings.TrimSpace(match[4])
	}
}

// words splits at white space outside quotes, and removes the quotes.
func words(text string) (all []string) {
	var word strings.Builder
	var quote rune
	var begun, escaped bool
	for _, r := range text + " " {
		switch {
		case escaped:
			word.WriteRune(r)
			escaped = false
		case r == '\\':
			begun, escaped = true, true
		case quote != 0 && r == quote:
			quote = 0
		case quote == 0 && (r == '"' || r == '\''):
			begun, quote = true, r
		case quote != 0 || !unicode.IsSpace(r):
			word.WriteRune(r)
			begun = true
		case begun:
			all, begun = append(all, word.String()), false
			word.Reset()
		}
	}
	return all
}

// dropIn returns the drop-in that runs Keelson with the unit's own wrapper, arguments and environment. If the program
// has been removed, ExecStartPre runs "uninstall" from the backup. That needs a unit of its own, since it restarts this one.
func (u *unit) dropIn(program, backup string, more ...string) string {
	line := slices.Concat([]string{u.wrapper + program, u.arguments}, more)
	if u.inScript {
		// The arguments end with the script's closing quote.
		line = slices.Concat([]string{u.wrapper + program}, more, []string{u.arguments})
	}
	return `# Written by "keelson install", and removed by "keelson uninstall".
[Unit]
After=containerd.service crio.service dbus.service systemd-logind.service

[Service]
Type=notify
ExecStartPre=-/bin/sh -c 'test -x ` + program + ` || systemd-run --no-block --collect --unit=keelson-uninstall ` + backup + ` uninstall --timeout=1h'
ExecStart=
ExecStart=` + strings.Join(line, " ") + `
Restart=always
RestartSec=2
WatchdogSec=60
TimeoutAbortSec=10
KillMode=process
`
}

// uninstallDropIn restores the stock ExecStart. It keeps KillMode, so that stopping Keelson does not kill the mount
// helpers of running pods.
const uninstallDropIn = `# Left by an unfinished "keelson uninstall". Run that again.
[Service]
KillMode=process
`
