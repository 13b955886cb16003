"""Models, program generators and checks that several tests share."""
