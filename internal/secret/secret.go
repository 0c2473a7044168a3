// Package secret owns keeping the secrets of a mount out of errors, which become events.
package secret

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// shortest is the least length of a secret that Redact removes. The gaps that a
// shorter one made in ordinary words would give it away.
const shortest = 4

// Redact removes secrets from a message, which often quotes a command line.
func Redact(message string, secrets []string) string {
	for _, secret := range slices.SortedFunc(slices.Values(secrets), func(a, b string) int { return len(b) - len(a) }) {
		if secret = strings.TrimSpace(secret); len(secret) >= shortest {
			message = strings.ReplaceAll(message, secret, "[secret]")
		}
	}
	return message
}

// option matches a secret's name and its value. CIFS also takes user=name%password, and doubles a comma in a password.
var option = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)(?:(?:pass(?:word|wd|phrase)?\d?|pwd|secret|token|key)[= ]+|user(?:name)?=[^,%]*%)("[^"]*"|(?:[^,]|,,)+)`)
})

// InOptions returns the secrets in mount options. Other options stay readable, since a mount often fails over one.
func InOptions(options []string) (secrets []string) {
	for _, text := range options {
		for _, match := range option().FindAllStringSubmatch(text, -1) {
			value := strings.Trim(match[1], `"'`)
			// Options of a FUSE program may be several words of a command line.
			word, _, _ := strings.Cut(value, " ")
			if secrets = append(secrets, value, word, strings.ReplaceAll(value, ",,", ",")); len(word) < shortest {
				secrets = append(secrets, match[0])
			}
		}
	}
	return secrets
}

// Split cuts mount options before the first that holds a secret. Their order is kept, because a later one overrides an earlier.
func Split(options []string) (open, sensitive []string) {
	if i := slices.IndexFunc(options, option().MatchString); i >= 0 {
		return options[:i:i], options[i:]
	}
	return options, nil
}
