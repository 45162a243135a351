// Command gocaves runs a command together with Couchbase's key-value mock, and exits with the command's status.
// Start it through ../with-gocaves.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"

	"github.com/couchbaselabs/gocaves/mock/mockimpl"
)

func main() {
	err := run(os.Args[1:])
	var failed *exec.ExitError
	if errors.As(err, &failed) {
		os.Exit(failed.ExitCode())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "gocaves:", err)
		os.Exit(1)
	}
}

func run(command []string) error {
	if len(command) == 0 {
		return errors.New("no command to run")
	}
	if err := requireLoopbackOnly(); err != nil {
		return err
	}
	log.SetOutput(io.Discard) // The mock logs every packet.
	cluster, err := mockimpl.NewDefaultCluster()
	if err != nil {
		return err
	}
	child := exec.Command(command[0], command[1:]...)
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	child.Env = append(os.Environ(),
		"TRUEUP_CONFORMANCE_URL="+cluster.ConnectionString(),
		"TRUEUP_CONFORMANCE_USERNAME=Administrator",
		"TRUEUP_CONFORMANCE_PASSWORD=password",
	)
	return child.Run()
}

// The mock listens on every interface, with a well-known password.
func requireLoopbackOnly() error {
	interfaces, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, each := range interfaces {
		if each.Flags&net.FlagUp != 0 && each.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("%s is up: run in a separate network namespace", each.Name)
		}
	}
	return nil
}
