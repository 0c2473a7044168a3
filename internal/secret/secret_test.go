package secret

import (
	"slices"
	"testing"
)

func TestOnlyTheSecretsOfMountOptionsAreRedacted(t *testing.T) {
	for _, row := range []struct{ option, message, want string }{
		{"password=hunter2", "mount -o vers=3.0,password=hunter2 failed", "mount -o vers=3.0,password=[secret] failed"},
		{"username=anna,Password2=hunter2,ro", "anna may not use hunter2", "anna may not use [secret]"},
		{"pass=one,,two,ro", "one,two or one,,two, ro", "[secret] or [secret], ro"},
		{`password="one,two",ro`, "bad one,two", "bad [secret]"},
		{"user=anna%hunter2", "anna%hunter2", "anna%[secret]"},
		{"--account-key hunter2 --debug", "key hunter2 is wrong", "key [secret] is wrong"},
		{"secret=AQB+x/w==", "secret=AQB+x/w==", "secret=[secret]"},
		{"password=ail", "password=ail failed", "[secret] failed"},
		{"nfsvers=4.11,secretfile=/etc/ceph", "nfsvers=4.11,secretfile=/etc/ceph", "nfsvers=4.11,secretfile=/etc/ceph"},
	} {
		if got := Redact(row.message, InOptions([]string{"noatime", row.option})); got != row.want {
			t.Errorf("with %s: got %q, want %q", row.option, got, row.want)
		}
	}
}

func TestSplittingOptionsKeepsTheirOrder(t *testing.T) {
	open, sensitive := Split([]string{"hard", "rw,password=hunter2", "ro"})
	if !slices.Equal(open, []string{"hard"}) || !slices.Equal(sensitive, []string{"rw,password=hunter2", "ro"}) {
		t.Errorf("got %q and %q", open, sensitive)
	}
	if open, sensitive := Split([]string{"hard"}); len(open) != 1 || sensitive != nil {
		t.Errorf("without a secret: got %q and %q", open, sensitive)
	}
}

func TestEachLineOfASecretIsRedacted(t *testing.T) {
	hide := Redactor([][]byte{[]byte("hunter2"), []byte("hunter2-and-more"), []byte("BEGIN KEY\r\nc2VjcmV0\n"), []byte("1")}, minLength)
	if got := hide("1: hunter2-and-more c2VjcmV0 hunter2 eyJhbGci.eyJzdWIi.c2ln-_"); got != "1: [secret] [secret] [secret] [secret]" {
		t.Errorf("got %q", got)
	}
}
